"""Boxes in COCO's, Pascal VOC's and YOLO's files, and in tables."""
