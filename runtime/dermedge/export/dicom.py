"""A case as a DICOM Dermoscopic Photography Image (PS3.3 A.32.11).

An examination is a study, and each image a series of its own, since a series has one frame of reference.
"""

import io
from datetime import datetime
from functools import cache
from importlib.metadata import version

from PIL import Image
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate

from dermedge.export import pictures
from dermedge.export.records import Record, pseudonym
from dermedge.inference.images import decode

MAX_ID_BYTES = 64
_BASELINE = 0xC0

# These must be present, and may be empty where nothing is known.
_UNKNOWN = (
    *("PatientName", "PatientBirthDate", "PatientSex", "ReferringPhysicianName", "AccessionNumber"),
    *("StudyDate", "StudyTime", "Laterality", "PatientOrientation", "AcquisitionContextSequence"),
    *("LightSourcePolarization", "EmitterColorTemperature", "ContactMethod", "OpticalMagnificationFactor"),
    "PositionReferenceIndicator",
)


def photograph(about: Record, image: bytes, secret: bytes) -> bytes:
    def identifier(*of: object) -> uid.UID:
        return uid.generate_uid(entropy_srcs=[pseudonym(secret, "U", *of)])

    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.SpecificCharacterSet = "ISO_IR 192"
    for keyword in _UNKNOWN:
        setattr(dataset, keyword, None)
    dataset.SOPClassUID, dataset.Modality = uid.DermoscopicPhotographyImageStorage, "DMS"
    dataset.ImageType, dataset.RecognizableVisualFeatures = ["ORIGINAL", "PRIMARY"], "NO"
    dataset.Manufacturer = dataset.ManufacturerModelName = "dermedge"
    dataset.DeviceSerialNumber, dataset.SoftwareVersions = pseudonym(secret, "D"), _version()

    dataset.PatientID = about.patient_id or about.group
    if about.patient and len(about.patient.encode()) <= MAX_ID_BYTES and "\\" not in about.patient:
        dataset.PatientID = about.patient
    elif about.patient:
        dataset.PatientComments = about.patient
    # The same case gets the same identifiers again, so an archive keeps it once; a changed one is a new instance.
    study = dataset.PatientID, about.group, bool(about.captured_at)
    dataset.StudyInstanceUID = identifier("study", study)
    dataset.SeriesInstanceUID = identifier("series", study, about.case)
    dataset.SOPInstanceUID = identifier("instance", about)
    dataset.SeriesNumber, dataset.InstanceNumber = about.case, 1
    dataset.FrameOfReferenceUID = identifier("frame", about.case)  # the dermoscope moves between any two images
    dataset.StudyID = about.group[:16]
    if about.lesion_id:
        dataset.TrackingID, dataset.TrackingUID = about.lesion or about.lesion_id, identifier(about.lesion_id)
    if about.label:
        dataset.ImageComments = f"{about.label} ({about.basis})" if about.basis else about.label
    if about.captured_at:
        time = datetime.fromisoformat(about.captured_at)
        dataset.StudyDate = dataset.ContentDate = f"{time:%Y%m%d}"
        dataset.ContentTime, dataset.TimezoneOffsetFromUTC = f"{time:%H%M%S}", f"{time:%z}"

    dataset.LossyImageCompression = "01" if image.startswith(pictures.START) else None
    if not _wrap(dataset, image):
        dataset.set_pixel_data(decode(image, None), "RGB", 8, generate_instance_uid=False)
    buffer = io.BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


def _wrap(dataset: Dataset, image: bytes) -> bool:
    """Put in a JPEG as it is, if a viewer would show it rightly: baseline, upright and in YCbCr."""
    if not image.startswith(pictures.START) or pictures.orientation(image) != 1:
        return False
    jpeg = pictures.bare_jpeg(image)
    opened = Image.open(io.BytesIO(jpeg))
    baseline = any(marker == _BASELINE for marker, _, _ in pictures.segments(jpeg))
    if not baseline or opened.mode != "RGB" or opened.info.get("adobe_transform") == 0:
        return False
    dataset.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
    dataset.Columns, dataset.Rows = opened.size
    dataset.SamplesPerPixel, dataset.PlanarConfiguration, dataset.PixelRepresentation = 3, 0, 0
    dataset.BitsAllocated, dataset.BitsStored, dataset.HighBit = 8, 8, 7
    dataset.PhotometricInterpretation = "YBR_FULL_422"  # the only one allowed here, whatever the subsampling
    if profile := opened.info.get("icc_profile"):
        dataset.ICCProfile = profile
    dataset.add_new("PixelData", "OB", encapsulate([jpeg]))
    return True


@cache
def _version() -> str:
    return version("dermedge")
