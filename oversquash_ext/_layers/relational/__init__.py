"""The relational layers of Brockschmidt (ICML 2020), as Alon & Yahav ran them."""
