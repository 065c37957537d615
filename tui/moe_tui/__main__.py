from moe_tui.cli import main

main()
