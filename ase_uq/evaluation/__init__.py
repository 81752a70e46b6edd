"""Testing a calculator on labelled structures: its errors, and how well its bars cover them."""
