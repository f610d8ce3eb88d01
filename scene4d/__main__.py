from scene4d.cli import main

main()
