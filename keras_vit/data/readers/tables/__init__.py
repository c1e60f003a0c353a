"""CSV and TSV files with a row for each image. `examples` is the way in."""
