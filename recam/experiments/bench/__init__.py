"""`recam bench`: recam against its peers, and the rows and models that they run on."""
