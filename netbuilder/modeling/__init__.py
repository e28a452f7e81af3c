"""What a model knows about its parameters: tags, initializers and sharing."""
