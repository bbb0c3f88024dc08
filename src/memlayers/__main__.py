from memlayers.cli import main

main()
