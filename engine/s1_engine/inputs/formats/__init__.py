"""A reader for each format of image: `read(data, check_size)` gives a `Stored`.

Nearly every screenshot is a PNG or a JPEG, so those are taken apart here, and a codec gets their
pixels alone. That is faster than Pillow's readers, which also parse all metadata, with no bound on
its memory. The other formats are left to them.
"""
