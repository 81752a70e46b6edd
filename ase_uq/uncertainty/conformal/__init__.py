"""The statistics of split conformal prediction. It works on arrays, and knows no potential."""
