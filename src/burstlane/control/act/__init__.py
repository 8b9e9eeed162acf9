"""Makes the outside calls that the committed records ask for, until each is answered."""
