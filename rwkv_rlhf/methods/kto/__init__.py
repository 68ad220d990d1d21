"""KTO: learning from thumbs up and down."""
