// The hashes that other programs record and that S3 asks for, from the OS's or OpenSSL's code.
#pragma once

#include <functional>
#include <span>
#include <string>

namespace dscheckpoint::aio {

enum class Sha { sha1, sha256, md5 };

using HashInput = std::function<void(std::span<const std::byte>)>;

bool has_sha(); // false in a build without OpenSSL
// The raw hash of all that `feed` gives to its argument.
std::string sha_of(Sha kind, const std::function<void(const HashInput&)>& feed);

} // namespace dscheckpoint::aio
