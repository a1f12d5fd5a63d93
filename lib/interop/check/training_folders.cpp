#include "interop/check/training_folders.hpp"

#include "dscheckpoint/reader.hpp"
#include "interop/check/file_check.hpp"
#include "interop/sources.hpp"
#include "interop/torch/container.hpp"

#include <algorithm>

namespace dscheckpoint::interop {
namespace {

using Names = std::vector<std::string>;

Names matching(const Names& names, std::initializer_list<std::string_view> globs) {
  Names found;
  std::ranges::copy_if(names, std::back_inserter(found), [&](const std::string& name) {
    return std::ranges::any_of(globs, [&](std::string_view glob) { return matches(glob, name); });
  });
  return found;
}

bool has_any(const Names& names, std::initializer_list<std::string_view> globs) {
  return !matching(names, globs).empty();
}

void refuse_lack(std::string_view framework, const Names& lacks) {
  if (lacks.empty()) return;
  std::string list;
  for (const std::string& lack : lacks) list += (list.empty() ? "" : ", ") + lack;
  throw Error(
      Fault{.kind = ErrorKind::incomplete,
            .cause = text("this checkpoint of {} lacks {}", framework, list),
            .advice = "To resume, use an earlier checkpoint. Its other files may be sound"});
}

// Shows `look` the pickle of a torch file. One that is malformed has its own fault, and is left
// out.
void with_pickle(aio::Context& context, const aio::Path& path,
                 const std::function<void(const pickle::Value&)>& look) {
  try {
    const Region file = open_region(context, path);
    const auto archive =
        std::make_shared<Archive>(context, path, file, zip::read_directory(file), false);
    look(*torch::open_zipped(*archive, [&] { context.poll(); }).root);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::damaged && error.kind() != ErrorKind::usage) throw;
  }
}

bool has_step(aio::Context& context, const aio::Path& state) {
  try {
    return read_python_json(open_region(context, state)).root().find("global_step").has_value();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::damaged) throw;
    return false;
  }
}

bool is_numbered(const aio::Path& folder) {
  return matches("checkpoint-[0-9]*",
                 to_utf8(aio::tidy_path(aio::absolute_path(folder).lexically_normal()).filename()));
}

// The largest of a number or a list of them; 0 for anything else.
std::uint64_t count_in(const pickle::Value& dictionary, std::string_view key) {
  const pickle::Value* value =
      dictionary.kind == pickle::Kind::dict ? dictionary.find(key) : nullptr;
  if (value == nullptr) return 0;
  std::uint64_t count = value->kind == pickle::Kind::integer ? value->whole() : 0;
  if (!value->is_sequence()) return count;
  for (const pickle::Value* item : value->items) count = std::max(count, item->whole());
  return count;
}

} // namespace

bool is_trainer_folder(const aio::Path& folder, const Names& names) {
  if (has_any(names, {"rng_state.pth", "rng_state_[0-9]*.pth"})) {
    return has_any(names, {"trainer_state.json", "training_args.bin"}) || is_numbered(folder);
  }
  if (!has_any(names, {"trainer_state.json", "training_args.bin"})) return false;
  // The folder of the final model has those two as well.
  return is_numbered(folder) || has_any(names, {"optimizer.pt", "scheduler.pt"});
}

void check_trainer_folder(aio::Context& context, const aio::Path& folder) {
  const Names names = list_source(context, folder);
  const bool has_deepspeed = has_any(names, {"global_step[0-9]*"});
  const bool has_optimizer = has_deepspeed || has_any(names, {"optimizer*", "rank*-optimizer.pt"});
  const bool has_scheduler = has_deepspeed || has_any(names, {"scheduler.*"});
  const bool has_generators = has_any(names, {"rng_state*.pth"});
  bool resumes = has_optimizer || has_scheduler || has_generators;
  if (!resumes && has_any(names, {"training_args.bin"})) {
    with_pickle(context, folder / "training_args.bin", [&](const pickle::Value& arguments) {
      const pickle::Value* only_model = arguments.find_member("save_only_model");
      resumes = only_model == nullptr || !only_model->flag();
    });
  }
  // A subclass may put the weights in folders of its own.
  const auto is_folder = [&](const std::string& name) {
    const auto status = find_source(context, folder / from_utf8(name));
    return status && status->type == aio::FileType::directory;
  };
  const Names weights = matching(names, {"*.safetensors*", "*model*.bin*", "*model*.pt"});
  const bool needs_index =
      has_any(weights, {"*-of-[0-9]*"}) && !has_any(weights, {"*.index*.json"});
  Names lacks;
  if (weights.empty() && std::ranges::none_of(names, is_folder)) lacks.emplace_back("the weights");
  if (needs_index) lacks.emplace_back("the index of its weights");
  if (resumes && !has_optimizer) lacks.emplace_back("optimizer.pt");
  if (resumes && !has_scheduler) lacks.emplace_back("scheduler.pt");
  if (resumes && !has_generators) lacks.emplace_back("rng_state.pth");
  if (!has_any(names, {"trainer_state.json"}) ||
      !has_step(context, folder / "trainer_state.json")) {
    lacks.emplace_back("a whole trainer_state.json");
  }
  refuse_lack("Trainer", lacks);
}

bool is_deepspeed_folder(const Names& names) {
  return has_any(names,
                 {"*mp_rank_[0-9]*_model_states.pt", "*zero_pp_rank_[0-9]*_optim_states.pt"});
}

std::string naming_advice(const Names& names) {
  if (has_any(names, {"zero_pp_rank_*_model_states.pt"})) return std::string(zero_3_advice);
  const Names models = matching(names, {"mp_rank_[0-9]*_model_states.pt"});
  if (models.size() > 1) {
    return "Each model-parallel rank saved its own part. Merge them with the framework's own tools";
  }
  const Names& candidates = models.empty() ? names : models;
  const auto file = std::ranges::find_if(candidates, has_foreign_name);
  return file == candidates.end() ? "" : text("Name one of its files, such as {}", quote(*file));
}

void check_deepspeed_folder(aio::Context& context, const aio::Path& folder) {
  const Names names = list_source(context, folder);
  const Names models = matching(names, {"*mp_rank_[0-9]*_model_states.pt"});
  const Names optimizers = matching(names, {"*zero_pp_rank_[0-9]*_optim_states.pt"});
  std::uint64_t model_ranks = 1;
  std::uint64_t partitions = 0; // of ZeRO
  if (!models.empty()) {
    with_pickle(context, folder / from_utf8(models.front()), [&](const pickle::Value& state) {
      model_ranks = std::max(model_ranks, count_in(state, "mp_world_size"));
      const pickle::Value* shapes = state.find("param_shapes");
      if (shapes != nullptr && shapes->kind != pickle::Kind::none)
        partitions = count_in(state, "dp_world_size");
    });
  }
  if (!optimizers.empty()) {
    with_pickle(context, folder / from_utf8(optimizers.front()), [&](const pickle::Value& state) {
      const pickle::Value* own = state.find("optimizer_state_dict");
      if (const std::uint64_t count = own != nullptr ? count_in(*own, "partition_count") : 0)
        partitions = count;
    });
  }
  const bool is_stage_3 = has_any(models, {"zero_pp_rank_*"});
  constexpr std::size_t most_named = 8;
  Names lacks;
  const auto need = [&](const std::string& name) {
    if (!std::ranges::binary_search(names, name) &&
        !std::ranges::binary_search(names, "bf16_" + name))
      lacks.push_back(name);
  };
  for (std::uint64_t rank = 0; rank < model_ranks && lacks.size() < most_named; ++rank) {
    if (!is_stage_3) need(text("mp_rank_{:02}_model_states.pt", rank));
    for (std::uint64_t part = 0; part < partitions && lacks.size() < most_named; ++part) {
      if (is_stage_3) need(text("zero_pp_rank_{}_mp_rank_{:02}_model_states.pt", part, rank));
      need(text("zero_pp_rank_{}_mp_rank_{:02}_optim_states.pt", part, rank));
    }
    if (is_stage_3 && partitions == 0) break;
  }
  refuse_lack("DeepSpeed", lacks);
}

} // namespace dscheckpoint::interop
