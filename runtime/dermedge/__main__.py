from dermedge.cli import main

main()
