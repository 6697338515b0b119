"""Making and reading the X.509 certificates of a fleet and of a web page."""

import ipaddress
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from dermedge.errors import ConfigError

SKEW = timedelta(days=2)  # everything is valid from this long before it is made, for clocks that are a little behind
RENEW_WITHIN = timedelta(days=90)


class Identity(NamedTuple):
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @property
    def certificate_pem(self) -> bytes:
        return self.certificate.public_bytes(serialization.Encoding.PEM)

    @property
    def key_pem(self) -> bytes:
        form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        return self.key.private_bytes(*form)


def now() -> datetime:
    return datetime.now(timezone.utc)


def authority(name: str, days: int) -> Identity:
    usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)  # certificates and revocations
    return _make(name, days, None, [x509.BasicConstraints(ca=True, path_length=0), usage])


def client(name: str, days: int, issuer: Identity) -> Identity:
    usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
    return _make(name, days, issuer, [x509.BasicConstraints(ca=False, path_length=None), usage])


def server(name: str, addresses: Sequence[str], days: int, issuer: Identity | None = None) -> Identity:
    """With no issuer, it signs itself."""
    usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    known_as = x509.SubjectAlternativeName([general_name(address) for address in dict.fromkeys(addresses)])
    return _make(name, days, issuer, [x509.BasicConstraints(ca=False, path_length=None), usage, known_as])


def revocation_list(serials: Sequence[int], issuer: Identity) -> bytes:
    """It lasts as long as its issuer: a broker refuses every client once its list is out of date."""
    start = issuer.certificate.not_valid_before_utc
    revoked = [x509.RevokedCertificateBuilder(serial, start).build() for serial in serials]
    builder = x509.CertificateRevocationListBuilder(
        issuer.certificate.subject, start, issuer.certificate.not_valid_after_utc, [], revoked
    )
    builder = builder.add_extension(x509.CRLNumber(len(serials)), critical=False)
    return builder.sign(issuer.key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def read(path: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    except ValueError:
        raise ConfigError(f"{path} is not a certificate in PEM form") from None


def names(certificate: x509.Certificate) -> list[str]:
    with suppress(x509.ExtensionNotFound):
        known_as = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        return [name.lower() for name in known_as.get_values_for_type(x509.DNSName)]
    return []


def fingerprint(certificate: x509.Certificate) -> str:
    return certificate.fingerprint(hashes.SHA256()).hex(":").upper()


def untimely(certificate: x509.Certificate, what: str) -> str | None:
    """Why the certificate is not valid by this machine's clock, if it is not."""
    clock, start, end = now(), certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if clock < start:
        return f"this machine's clock is wrong: it says {clock:%Y-%m-%d %H:%M} UTC, before {what} was made"
    if clock > end:
        return f"{what} expired on {end:%Y-%m-%d}, if this machine's clock ({clock:%Y-%m-%d %H:%M} UTC) is right"
    return None


def general_name(text: str) -> x509.GeneralName:
    with suppress(ValueError):
        return x509.IPAddress(ipaddress.ip_address(text))
    if not re.fullmatch(r"(?=.{1,253}\Z)[\w-]{1,63}(\.[\w-]{1,63})*", text, re.ASCII):
        raise ConfigError(f"{text!r} is neither a host name nor an IP address")
    return x509.DNSName(text.lower())


def _make(name: str, days: int, issuer: Identity | None, extensions: Sequence[x509.ExtensionType]) -> Identity:
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    signer, start = issuer.key if issuer else key, now() - SKEW
    end = start + timedelta(days=days)
    builder = x509.CertificateBuilder(
        issuer.certificate.subject if issuer else subject,
        subject,
        key.public_key(),
        x509.random_serial_number(),
        start,
        min(end, issuer.certificate.not_valid_after_utc) if issuer else end,
    )
    # Python 3.13 refuses certificates without these two.
    identifiers = (
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    )
    for extension in (*extensions, *identifiers):
        builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints | x509.KeyUsage))
    return Identity(builder.sign(signer, hashes.SHA256()), key)
