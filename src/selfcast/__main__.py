from selfcast.cli.app import main

main()
