"""Learning at a gateway: answers to the fleet's queries, and training on the site's own rows."""
