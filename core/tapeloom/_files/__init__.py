"""The contract for file formats, and loading and saving in any of them."""
