// A training loop that can be killed at any moment and goes on where it was: train RUN STEPS OUT
#include <dscheckpoint/dscheckpoint.hpp>

#include <array>
#include <fstream>
#include <iostream>
#include <random>
#include <vector>

namespace dsc = dscheckpoint;

namespace {

constexpr std::size_t parameter_count = 100'000;

// All that decides the next step. Leave any of it out, and a resumed run drifts.
struct State {
  std::vector<float> weight = std::vector<float>(parameter_count);
  std::vector<float> momentum = std::vector<float>(parameter_count);
  std::array<std::uint64_t, 1> seed{1};

  [[nodiscard]] dsc::Contents contents() const {
    dsc::Contents contents;
    contents.add("weight", dsc::DType::f32, {parameter_count}, weight);
    contents.add("momentum", dsc::DType::f32, {parameter_count}, momentum);
    contents.add("seed", dsc::DType::u64, {}, seed);
    return contents;
  }

  void load(const dsc::Reader& reader) {
    reader.read_into("weight", weight);
    reader.read_into("momentum", momentum);
    reader.read_into("seed", seed);
  }
};

// Fits noisy samples of a ramp, and returns the loss. It changes only the seed.
double forward_and_backward(State& state, std::vector<float>& gradient) {
  std::mt19937_64 generator(state.seed[0]);
  std::normal_distribution<float> noise(0, 0.1F);
  double loss = 0;
  for (std::size_t i = 0; i < parameter_count; ++i) {
    gradient[i] = state.weight[i] - (static_cast<float>(i) / parameter_count + noise(generator));
    loss += gradient[i] * gradient[i];
  }
  state.seed[0] = generator();
  return loss / parameter_count;
}

void update(State& state, const std::vector<float>& gradient) {
  for (std::size_t i = 0; i < parameter_count; ++i) {
    state.momentum[i] = 0.9F * state.momentum[i] + gradient[i];
    state.weight[i] -= 0.001F * state.momentum[i];
  }
}

void train(State& state, const std::filesystem::path& root, std::uint64_t last_step) {
  dsc::Manager run(root, {.retention = {.keep_last = 2, .keep_best = 1}});
  const auto load = [&](std::uint64_t /*step*/, const dsc::Reader& reader) { state.load(reader); };
  std::uint64_t step = run.restore_latest(load).value_or(0);
  std::cout << "starting after step " << step << '\n';

  std::vector<float> gradient(parameter_count);
  std::optional<dsc::PendingSave> pending;
  while (++step <= last_step) {
    const double loss = forward_and_backward(state, gradient);
    if (pending) pending->fence(); // the deferred tensors are about to change
    update(state, gradient);
    if (step % 5 != 0) continue;
    // The seed is copied at once, and the rest during the next forward and backward pass.
    pending = run.save_async(step, state.contents(), loss, {"weight", "momentum"});
    std::cout << "step " << step << " loss " << loss << '\n' << std::flush;
  }
  run.wait(); // throws if any save failed
}

} // namespace

int main(int count, char** arguments) {
  if (count != 4) {
    std::cerr << "usage: train RUN STEPS OUT\n";
    return 2;
  }
  try {
    State state; // it outlives the Manager, which may still be reading it
    train(state, arguments[1], std::stoull(arguments[2]));
    std::ofstream out;
    out.exceptions(std::ios::failbit | std::ios::badbit);
    out.open(arguments[3], std::ios::binary);
    out.write(reinterpret_cast<const char*>(state.weight.data()), sizeof(float) * parameter_count);
    out.close();
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
