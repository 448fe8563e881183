from ftsup.cli import main

main()
