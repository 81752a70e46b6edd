"""The statistics of split conformal prediction. Arrays in, arrays out."""
