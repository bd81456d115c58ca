//! The SASL mechanisms PLAIN, EXTERNAL and ANONYMOUS, and password hashes.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use argon2::password_hash::phc::PasswordHash;
use argon2::{Algorithm, Argon2, Params, PasswordHasher, PasswordVerifier, Version};
use fe2o3_amqp_types::sasl::{SaslCode, SaslInit};
use foldhash::HashMap;
use serde_amqp::primitives::{Array, Symbol};

use super::identity::Identity;
use crate::amqp::codec::value::create_symbol_array;
use crate::error::{Error, Result};
use crate::runtime::{BlockingExecutor, Oneshot};
use crate::settings::{Permissions, ServerSettings, User};

/// Further logins that need a password hash fail immediately with a temporary error.
const MAX_PENDING_VERIFICATIONS: usize = 256;

pub(super) type AuthenticationResult = Result<Arc<Identity>, SaslCode>;
type PasswordDigest = [u8; 32];

/// Hashes `password` with Argon2id and a random salt, for a user's `password_hash`.
///
/// # Errors
///
/// Returns [`Error::InvalidSettings`] if `password` is empty or contains a NUL character, which
/// SASL PLAIN cannot transmit.
pub fn hash_password(password: &str) -> Result<String> {
    validate_password(password)?;
    let hash = Argon2::default().hash_password(password.as_bytes());
    let hash =
        hash.map_err(|error| Error::InvalidSettings(format!("cannot hash the password: {error}")))?;
    Ok(hash.to_string())
}

fn validate_password(password: &str) -> Result<()> {
    if password.is_empty() || password.contains('\0') {
        let reason = "a password must not be empty or contain a NUL character";
        return Err(Error::InvalidSettings(reason.to_owned()));
    }
    Ok(())
}

/// What a client's transport has established about the client.
pub(super) enum PeerCredentials {
    None,
    /// The file permissions of a Unix socket admit only its owner.
    SocketOwner,
    /// The common name of a verified client certificate.
    Certificate(String),
}

struct Account {
    identity: Arc<Identity>,
    password_hash: Option<PasswordHash>,
    /// Set once the password is known, so that later logins do not compute the slow hash.
    password_digest: OnceLock<PasswordDigest>,
}

pub(super) struct Authenticator {
    accounts: HashMap<String, Account>,
    anonymous: Option<Arc<Identity>>,
    socket_owner: Arc<Identity>,
    /// The random key of the digests, which makes the duration of a comparison meaningless.
    digest_key: uuid::Uuid,
    pending_count: AtomicUsize,
    pub executor: BlockingExecutor,
}

impl Authenticator {
    pub(super) fn new(settings: &ServerSettings) -> Result<Self> {
        let create_anonymous = |permissions| Arc::new(Identity { user: None, permissions });
        let permissions = settings.anonymous.clone().unwrap_or_else(Permissions::all);
        let mut authenticator = Self {
            accounts: HashMap::default(),
            anonymous: settings.allow_anonymous.then(|| create_anonymous(permissions)),
            socket_owner: create_anonymous(Permissions::all()),
            digest_key: uuid::Uuid::new_v4(),
            pending_count: AtomicUsize::new(0),
            executor: BlockingExecutor::new("nookmq-passwords"),
        };
        for (name, user) in &settings.users {
            let account = authenticator.create_account(name, user)?;
            authenticator.accounts.insert(name.clone(), account);
        }
        Ok(authenticator)
    }

    fn create_account(&self, name: &str, user: &User) -> Result<Account> {
        if name.is_empty() {
            return Err(Error::invalid_name(name, "a user's name must not be empty"));
        }
        let password_digest = OnceLock::new();
        if let Some(password) = &user.password {
            validate_password(&password.0)?;
            password_digest.get_or_init(|| self.compute_digest(password.0.as_bytes()));
        }
        let password_hash = user.password_hash.as_ref().map(|text| {
            parse_password_hash(&text.0).ok_or_else(|| {
                Error::InvalidSettings(format!(
                    "the password_hash of user {name:?} is not an Argon2 hash; `nookmq hash-password` creates one"
                ))
            })
        });
        let identity =
            Identity { user: Some(name.to_owned()), permissions: user.permissions.clone() };
        Ok(Account {
            identity: Arc::new(identity),
            password_hash: password_hash.transpose()?,
            password_digest,
        })
    }

    /// Computes Argon2 with its lowest cost, which takes microseconds.
    fn compute_digest(&self, password: &[u8]) -> PasswordDigest {
        let mut digest = PasswordDigest::default();
        Params::new(Params::MIN_M_COST, Params::MIN_T_COST, Params::MIN_P_COST, None)
            .map(|params| Argon2::new(Algorithm::Argon2id, Version::V0x13, params))
            .and_then(|hasher| {
                hasher.hash_password_into(password, self.digest_key.as_bytes(), &mut digest)
            })
            .expect("the parameters are constant, and a password is shorter than 4 GiB");
        digest
    }

    /// Returns the mechanisms for a client, in order of preference.
    pub(super) fn list_mechanisms(&self, peer: &PeerCredentials) -> Array<Symbol> {
        let mechanisms = [
            ("EXTERNAL", self.find_certificate_identity(peer).is_some()),
            ("PLAIN", !self.accounts.is_empty()),
            ("ANONYMOUS", self.find_anonymous_identity(peer).is_some()),
        ];
        create_symbol_array(
            mechanisms.into_iter().filter(|(_, is_offered)| *is_offered).map(|(name, _)| name),
        )
    }

    fn find_certificate_identity(&self, peer: &PeerCredentials) -> Option<&Arc<Identity>> {
        let PeerCredentials::Certificate(name) = peer else { return None };
        Some(&self.accounts.get(name)?.identity)
    }

    fn find_anonymous_identity(&self, peer: &PeerCredentials) -> Option<&Arc<Identity>> {
        match peer {
            PeerCredentials::SocketOwner => Some(&self.socket_owner),
            _ => self.anonymous.as_ref(),
        }
    }

    /// Starts to authenticate a client. `init` is `None` if the client skipped SASL.
    pub(super) fn authenticate_client(
        self: &Arc<Self>,
        init: Option<SaslInit>,
        peer: &PeerCredentials,
    ) -> Oneshot<AuthenticationResult> {
        let result = Oneshot::new();
        let response = init.as_ref().and_then(|init| init.initial_response.as_ref());
        let response = response.map_or(&[][..], |response| response);
        let identity = match init.as_ref().map(|init| init.mechanism.as_str()) {
            None => self.find_certificate_identity(peer).or(self.find_anonymous_identity(peer)),
            Some("ANONYMOUS") => self.find_anonymous_identity(peer),
            Some("EXTERNAL") => self.find_certificate_identity(peer).filter(|identity| {
                response.is_empty() || identity.user.as_deref().map(str::as_bytes) == Some(response)
            }),
            Some("PLAIN") if let Some((user, password)) = parse_plain_response(response) => {
                self.start_verification(user, password, &result);
                return result;
            }
            Some(_) => None,
        };
        result.send(identity.cloned().ok_or(SaslCode::Auth));
        result
    }

    fn start_verification(
        self: &Arc<Self>,
        user: &str,
        password: &[u8],
        result: &Oneshot<AuthenticationResult>,
    ) {
        let digest = self.compute_digest(password);
        if let Some(identity) = self.find_identity_by_digest(user, &digest) {
            return result.send(Ok(identity));
        }
        let increment = |count: usize| (count < MAX_PENDING_VERIFICATIONS).then_some(count + 1);
        if self.pending_count.try_update(Ordering::Relaxed, Ordering::Relaxed, increment).is_err() {
            return result.send(Err(SaslCode::SysTemp));
        }
        let (authenticator, result) = (self.clone(), result.clone());
        let (user, password) = (user.to_owned(), password.to_vec());
        self.executor.spawn_job(move || {
            let identity = authenticator.verify_password(&user, &password, digest);
            authenticator.pending_count.fetch_sub(1, Ordering::Relaxed);
            result.send(identity.ok_or(SaslCode::Auth));
        });
    }

    fn find_identity_by_digest(
        &self,
        user: &str,
        digest: &PasswordDigest,
    ) -> Option<Arc<Identity>> {
        let account = self.accounts.get(user)?;
        (account.password_digest.get() == Some(digest)).then(|| account.identity.clone())
    }

    /// Every failure costs one hash, so that its duration does not reveal whether `user` exists.
    fn verify_password(
        &self,
        user: &str,
        password: &[u8],
        digest: PasswordDigest,
    ) -> Option<Arc<Identity>> {
        if let Some(identity) = self.find_identity_by_digest(user, &digest) {
            return Some(identity);
        }
        let Some(account @ Account { password_hash: Some(hash), .. }) = self.accounts.get(user)
        else {
            // The hash would take nearly all of a fuzz target's time.
            if !cfg!(fuzzing) {
                _ = std::hint::black_box(Argon2::default().hash_password(password));
            }
            return None;
        };
        Argon2::default().verify_password(password, hash).ok()?;
        account.password_digest.get_or_init(|| digest);
        Some(account.identity.clone())
    }
}

fn parse_password_hash(text: &str) -> Option<PasswordHash> {
    let hash = PasswordHash::new(text).ok()?;
    let is_argon2 =
        Algorithm::try_from(hash.algorithm.as_str()).is_ok() && Params::try_from(&hash).is_ok();
    (is_argon2 && hash.hash.is_some()).then_some(hash)
}

/// Returns the user and the password (RFC 4616). A client cannot act as another user.
fn parse_plain_response(response: &[u8]) -> Option<(&str, &[u8])> {
    let mut fields = response.splitn(3, |byte| *byte == 0);
    let (requested_user, user, password) = (fields.next()?, fields.next()?, fields.next()?);
    (requested_user.is_empty() || requested_user == user)
        .then_some((str::from_utf8(user).ok()?, password))
}
