"""An equation on one real vector: its linear algebra, its index, its consistent states and its steady states."""
