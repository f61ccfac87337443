from tiercache._cli.main import main

main()
