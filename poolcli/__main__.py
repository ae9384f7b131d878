from poolcli.cli.main import main

main()
