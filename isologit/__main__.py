from isologit.cli.main import main

main()
