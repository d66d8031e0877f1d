"""Say which tensor, which sample and which rank."""
