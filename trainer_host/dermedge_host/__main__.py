from dermedge_host.cli import main

main()
