// Runs an AOTInductor package with no Python. docs/recipes.md says how to build it.
//
//     run_package model.pt2 inputs.pt outputs.pt
//
// The inputs are a tuple of tensors from torch.save, and torch.load reads the outputs.
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <fstream>
#include <iostream>
#include <iterator>

int main(int count, char** arguments) try {
  if (count != 4) throw std::runtime_error("usage: run_package PACKAGE INPUTS OUTPUTS");
  std::ifstream source(arguments[2], std::ios::binary);
  if (!source) throw std::runtime_error(std::string("cannot read ") + arguments[2]);
  const c10::IValue saved = torch::jit::pickle_load({std::istreambuf_iterator<char>(source), {}});
  std::vector<at::Tensor> inputs;
  for (const c10::IValue& each : saved.toTupleRef().elements()) inputs.push_back(each.toTensor());

  torch::inductor::AOTIModelPackageLoader model(arguments[1]);
  std::vector<c10::IValue> outputs;
  for (const at::Tensor& each : model.run(inputs)) outputs.emplace_back(each.cpu());

  const std::vector<char> bytes = torch::jit::pickle_save(c10::ivalue::Tuple::create(outputs));
  if (!std::ofstream(arguments[3], std::ios::binary).write(bytes.data(), bytes.size()).flush()) {
    throw std::runtime_error(std::string("cannot write ") + arguments[3]);
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
