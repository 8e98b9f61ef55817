"""The MindRecord and TFRecord formats, and the data sets that read them."""
