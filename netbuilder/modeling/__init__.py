"""What a model knows about its parameters (tags, initializers and sharing), and modifiers of a finished net."""
