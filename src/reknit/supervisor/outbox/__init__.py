"""Messages to the outside, stored with the change that caused them and then delivered."""
