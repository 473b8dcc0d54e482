apiVersion: v2
name: lorafleet
description: Serves many tenants' LoRA adapters on one base model, as a KubeRay RayService
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
