from search_r1.cli.main import main

main()
