"""Self-supervised pre-training: masked patch prediction, and the masked autoencoder."""

from keras_vit.pretraining.mae import MaskedAutoencoder, Reconstruction, reconstruct_pixels
from keras_vit.pretraining.masked_patches import MASK_TARGETS, MaskedPatchModel
from keras_vit.pretraining.stored_decoders import FILE as DECODER_FILE
from keras_vit.pretraining.stored_decoders import StoredDecoder
