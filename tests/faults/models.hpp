// Tiny models with known bytes, and the means to tell which of them a path holds.
#pragma once

#include "dscheckpoint/dscheckpoint.hpp"
#include "faults/harness.hpp"

namespace dscheckpoint::testing {

// The library returned something wrong. Unlike an Error, this is never an acceptable ending.
struct Wrong : std::logic_error {
  using std::logic_error::logic_error;
};

// Every generation has the same names and sizes and other bytes, so that only a comparison of the
// bytes can tell a mixture from a whole.
struct Model {
  explicit Model(unsigned seed);

  [[nodiscard]] Contents contents() const;
  [[nodiscard]] Contents sealed_contents() const; // "weight" is also all of "tensors/weight.bin"
  // For a group of `rank_count`: a tensor in pieces, a replicated one, one that a single rank has,
  // and a file.
  [[nodiscard]] Contents part_of(std::uint32_t rank) const;
  [[nodiscard]] Tree folder(const std::string& name) const; // as such a model is published

  Tree tensors;
  std::string config;
};

inline constexpr std::uint32_t rank_count = 3;
inline constexpr unsigned generation_count = 3;
const Model& model(unsigned generation); // from 1

// Blocks of one page and shards of three, so that a model has several of both.
IoOptions small_io(std::shared_ptr<aio::Os> os, Backend backend = Backend::threads);
SaveOptions small_save(const IoOptions& io, bool overwrite);

// The generation whose tensors and config.json `reader` gives. Lets an Error pass, after checking
// that the failed read handed over no wrong byte. Throws Wrong for bytes of no one generation.
unsigned read_generation(const Reader& reader);
// The same after a full verify, or 0 if no checkpoint is committed. Damage is Wrong.
unsigned generation_at(const Path& path, const IoOptions& io);
// The generation whose tensors make up this safetensors file. Throws Wrong if there is none.
unsigned generation_of_file(const std::string& bytes);

} // namespace dscheckpoint::testing
