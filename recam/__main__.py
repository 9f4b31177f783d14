from recam.cli import main

main()
