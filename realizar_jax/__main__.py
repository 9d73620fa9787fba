from realizar_jax.cli import main

main()
