"""Runs a script in this process, so that it finds what it would under `python`."""

import builtins
import io
import os
import runpy
import sys
import types
from contextlib import suppress
from importlib.machinery import SourceFileLoader

from ftsup.protocol.errors import UsageError
from ftsup.protocol.launch import RankRole

# Python has `encodings` before it knows of any script, and ftsup cannot be replaced under itself.
_NEVER_SHADOWED = ("__main__", "encodings", "ftsup")


def run_as_main(role: RankRole) -> None:
    main = _new_main()
    sys.argv = ["-m" if role.module else role.script, *role.args]
    sys.orig_argv = [
        sys.executable,
        "-u",
        *(["-m"] if role.module else []),
        role.script,
        *role.args,
    ]
    path = os.path.join(os.getcwd(), role.script)
    is_file = not role.module and os.path.isfile(path) and not _is_archive(path)
    if not (is_file or role.module):
        _put_first_on_path(path)
    elif role.user_path and not sys.flags.safe_path:
        _put_first_on_path(os.getcwd() if role.module else os.path.dirname(os.path.realpath(path)))
    if not is_file:
        _run_module(role)
        return
    vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    with io.open_code(path) as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, vars(main))


def _new_main() -> types.ModuleType:
    """It stays in place after the script ends, for pickle and for atexit handlers."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    # multiprocessing notes `__main__` when imported, and finds a spawned child's classes there.
    if "__mp_main__" in sys.modules:
        sys.modules["__mp_main__"] = main
    return main


def _is_archive(path: str) -> bool:
    if path.endswith(".py"):
        return False
    import zipfile

    return zipfile.is_zipfile(path)


def _put_first_on_path(folder: str) -> None:
    """A module there wins over one of the same name that ftsup or torch has imported already."""
    sys.path.insert(0, folder)
    with suppress(OSError):
        for entry in os.listdir(folder):
            name, path = entry.removesuffix(".py"), os.path.join(folder, entry)
            source = path if name != entry else os.path.join(path, "__init__.py")
            spec = getattr(sys.modules.get(name), "__spec__", None)
            if spec is None or not spec.has_location or name in _NEVER_SHADOWED:
                continue
            if os.path.isfile(source) and os.path.realpath(spec.origin) != os.path.realpath(source):
                for loaded in [each for each in sys.modules if each.partition(".")[0] == name]:
                    del sys.modules[loaded]


def _run_module(role: RankRole) -> None:
    name = role.script if role.module else "__main__"
    try:
        runpy._run_module_as_main(name, alter_argv=role.module)  # type: ignore[attr-defined]
    except SystemExit as error:
        if isinstance(error.__context__, runpy._Error):  # type: ignore[attr-defined]
            problem = str(error.code).removeprefix(f"{sys.executable}: ")
            raise UsageError(f"{problem}; check the name and the working directory") from None
        raise
