#include "aio/sha.hpp"
#include "base/failure.hpp"

#ifdef DSCHECKPOINT_HAS_OPENSSL
// The newer interface would link megabytes of the library, and read its configuration.
#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/md5.h>
#include <openssl/sha.h>
#endif

namespace dscheckpoint::aio {

#ifdef DSCHECKPOINT_HAS_OPENSSL
bool has_sha() { return true; }

std::string sha_of(Sha kind, const std::function<void(const HashInput&)>& feed) {
  const auto run = [&](auto state, auto start, auto add, auto finish, std::size_t size) {
    std::string hash(size, '\0');
    bool works = start(&state) == 1;
    feed([&](auto bytes) { works = add(&state, bytes.data(), bytes.size()) == 1 && works; });
    if (finish(reinterpret_cast<unsigned char*>(hash.data()), &state) != 1 || !works) {
      fail(ErrorKind::io, "OpenSSL could not compute a hash");
    }
    return hash;
  };
  if (kind == Sha::md5) return run(MD5_CTX(), MD5_Init, MD5_Update, MD5_Final, MD5_DIGEST_LENGTH);
  if (kind == Sha::sha1)
    return run(SHA_CTX(), SHA1_Init, SHA1_Update, SHA1_Final, SHA_DIGEST_LENGTH);
  return run(SHA256_CTX(), SHA256_Init, SHA256_Update, SHA256_Final, SHA256_DIGEST_LENGTH);
}
#else
bool has_sha() { return false; }

std::string sha_of(Sha /*kind*/, const std::function<void(const HashInput&)>& /*feed*/) {
  refuse("this build lacks OpenSSL");
}
#endif

} // namespace dscheckpoint::aio
