# SHA-256 and SHA-1, to check the hashes that Hugging Face's cache records.
if(WIN32)
  list(APPEND DSCHECKPOINT_LIBRARIES bcrypt)
  return()
endif()

find_path(crypto_INCLUDE_DIR openssl/sha.h)
find_library(crypto_LIBRARY NAMES libcrypto.a crypto) # the few functions need no shared library
if(crypto_INCLUDE_DIR AND crypto_LIBRARY)
  list(APPEND DSCHECKPOINT_HEADER_DIRS ${crypto_INCLUDE_DIR})
  list(APPEND DSCHECKPOINT_LIBRARIES ${crypto_LIBRARY})
  add_compile_definitions(DSCHECKPOINT_HAS_OPENSSL)
else()
  message(WARNING "OpenSSL was not found, so verify will warn of each hash that it cannot check. "
                  "Install libssl-dev (Debian, Ubuntu).")
endif()
