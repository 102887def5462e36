"""Photos as phones save them, and the choice of the visual tokens that a draft model gets to see."""
