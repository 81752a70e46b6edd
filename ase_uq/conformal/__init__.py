"""Split conformal prediction on distances in a latent space. Arrays in, arrays out."""
