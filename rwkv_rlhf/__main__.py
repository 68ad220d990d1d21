from rwkv_rlhf.cli import main

main()
