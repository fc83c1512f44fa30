"""What methods and engines share: columns, method declarations, and the rules of fitting."""
