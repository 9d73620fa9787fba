"""Language models from GGUF and SafeTensors files as pure JAX functions, with their weights packed."""
