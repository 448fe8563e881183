from ftsup.trainer.gpt2.train import main

main()
