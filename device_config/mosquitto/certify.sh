#!/bin/sh
# Make NAME.key and NAME.crt in the current folder, signed by ca.key there, which the first call makes.
#   certify.sh broker HOSTNAME_OR_IPV4     the broker, under the address that devices use for it
#   certify.sh dermedge-host               the host
#   certify.sh DEVICE                      a device, under its fleet.device
set -eu
umask 077

name=${1:-} address=${2:-}
case $name in "" | ca | [!A-Za-z0-9]* | *[!A-Za-z0-9_.-]*)
    echo "certify.sh: give a name of letters, digits, '_', '.' and '-', other than ca" >&2
    exit 2 ;;
esac
case $name:$address in
    broker: | *:*[!A-Za-z0-9.-]*) echo "certify.sh: give the broker's host name or IPv4 address" >&2; exit 2 ;;
    *:) set -- -addext extendedKeyUsage=clientAuth ;;
    *:*[!0-9.]*) set -- -addext extendedKeyUsage=serverAuth -addext "subjectAltName=DNS:$address" ;;
    *) set -- -addext extendedKeyUsage=serverAuth -addext "subjectAltName=IP:$address" ;;
esac
if [ -e "$name.key" ]; then
    echo "certify.sh: $name.key exists; remove it to make another" >&2
    exit 1
fi

issue() {
    file=$1
    shift
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -keyout "$file.key" -out "$file.crt" "$@"
    chmod 644 "$file.crt"
}

# Python 3.13 refuses an authority that does not state its key usage.
[ -e ca.key ] || issue ca -subj "/CN=dermedge fleet authority" -days 7300 -addext keyUsage=critical,keyCertSign,cRLSign
issue "$name" -subj "/CN=$name" -days 3650 -CA ca.crt -CAkey ca.key -addext basicConstraints=critical,CA:FALSE "$@"
