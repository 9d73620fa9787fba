"""Between models and files: loading, describing, quantising and saving."""
