//! A private certificate authority.

use std::os::unix::fs::PermissionsExt;

use openssl::asn1::Asn1Time;
use openssl::bn::BigNum;
use openssl::ec::{EcGroup, EcKey};
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::{PKey, Private};
use openssl::x509::extension::{BasicConstraints, SubjectAlternativeName};
use openssl::x509::{X509, X509Name};

use super::process::{Folder, hand_over};

pub struct Authority {
    key: PKey<Private>,
    certificate: X509,
    folder: Folder,
    /// The path of its certificate.
    pub root: String,
}

/// Paths of PEM files.
pub struct Identity {
    pub certificate: String,
    pub key: String,
    /// The key, then the certificate.
    pub both: String,
}

impl Authority {
    pub fn new() -> Authority {
        let (folder, key) = (Folder::new("certificates"), new_key());
        let certificate = sign("authority", &key, None).unwrap();
        let root = folder.write("root.crt", certificate.to_pem().unwrap());
        Authority { key, certificate, folder, root }
    }

    /// `name` is both the common name and the host name.
    pub fn issue(&self, name: &str) -> Identity {
        let key = new_key();
        let certificate = sign(name, &key, Some(self)).unwrap().to_pem().unwrap();
        let key = key.private_key_to_pem_pkcs8().unwrap();
        let identity = Identity {
            certificate: self.folder.write(&format!("{name}.crt"), &certificate),
            key: self.folder.write(&format!("{name}.key"), &key),
            both: self.folder.write(&format!("{name}.pem"), [key, certificate].concat()),
        };
        // Postgres insists on this for its own key.
        std::fs::set_permissions(&identity.key, PermissionsExt::from_mode(0o600)).unwrap();
        hand_over(identity.key.as_ref());
        identity
    }
}

fn new_key() -> PKey<Private> {
    let curve = EcGroup::from_curve_name(Nid::X9_62_PRIME256V1).unwrap();
    PKey::from_ec_key(EcKey::generate(&curve).unwrap()).unwrap()
}

fn sign(name: &str, key: &PKey<Private>, issuer: Option<&Authority>) -> anyhow::Result<X509> {
    let mut subject = X509Name::builder()?;
    subject.append_entry_by_nid(Nid::COMMONNAME, name)?;
    let subject = subject.build();
    let mut builder = X509::builder()?;
    builder.set_version(2)?;
    builder.set_serial_number(&*BigNum::from_u32(fastrand::u32(1..))?.to_asn1_integer()?)?;
    builder.set_subject_name(&subject)?;
    builder.set_issuer_name(issuer.map_or(&subject, |issuer| issuer.certificate.subject_name()))?;
    builder.set_not_before(&*Asn1Time::from_unix(0)?)?;
    builder.set_not_after(&*Asn1Time::days_from_now(2)?)?;
    builder.set_pubkey(key)?;
    let context = builder.x509v3_context(None, None);
    let extension = match issuer {
        None => BasicConstraints::new().critical().ca().build()?,
        Some(_) if name.parse::<std::net::IpAddr>().is_ok() => {
            SubjectAlternativeName::new().ip(name).build(&context)?
        }
        Some(_) => SubjectAlternativeName::new().dns(name).build(&context)?,
    };
    builder.append_extension(extension)?;
    builder.sign(issuer.map_or(key, |issuer| &issuer.key), MessageDigest::sha256())?;
    Ok(builder.build())
}
