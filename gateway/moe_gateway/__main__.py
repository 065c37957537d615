from moe_gateway.cli import main

main()
