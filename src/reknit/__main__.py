from reknit.cli import main

main()
