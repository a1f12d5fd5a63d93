// Small torch and .npz files, for tests that cannot call Python.
#pragma once

#include "base/text.hpp"
#include "format/crc32.hpp"
#include "interop/numpy/npy.hpp"
#include "interop/zip/zip.hpp"

namespace dscheckpoint::testing {

using NamedBytes = std::map<std::string, std::string>;

inline std::string zip_file(const NamedBytes& contents) {
  std::string file;
  std::vector<zip::Entry> entries;
  for (const auto& [name, bytes] : contents) {
    entries.push_back({.name = name,
                       .header_offset = file.size(),
                       .size_bytes = bytes.size(),
                       .crc = format::crc_share(bytes_of(bytes), 0)});
    file += zip::encode_local_header(entries.back()) + bytes;
  }
  return file + zip::encode_directory(entries, file.size());
}

inline std::string npy_file(const std::string& bytes) {
  return numpy::encode_header("'|u1'", {bytes.size()}) + bytes;
}

inline std::string pickled_string(const std::string& value) {
  return '\x8c' + std::string(1, static_cast<char>(value.size())) + value;
}

// A dictionary of byte tensors, each with the storage of its own name.
inline std::string torch_pickle(const NamedBytes& tensors) {
  std::string out = "\x80\x04}";
  for (const auto& [name, bytes] : tensors) {
    const std::string size = text("I{}\n", bytes.size());
    out += text("{0}ctorch._utils\n_rebuild_tensor_v2\n(({1}ctorch\nByteStorage\n{0}{2}{3}tQ"
                "I0\n({3}t(I1\ntI00\n}}tRs",
                pickled_string(name), pickled_string("storage"), pickled_string("cpu"), size);
  }
  return out + '.';
}

inline std::string torch_file(const std::string& pickle, const NamedBytes& storages) {
  NamedBytes entries{{"model/data.pkl", pickle}};
  for (const auto& [key, bytes] : storages) entries["model/data/" + key] = bytes;
  return zip_file(entries);
}

} // namespace dscheckpoint::testing
