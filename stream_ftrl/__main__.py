from stream_ftrl.cli import main

main()
