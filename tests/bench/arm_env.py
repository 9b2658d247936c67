"""Meta-World's push task with two wide cameras and the robot's own state, as `bench.arm_env:Arm-v0`.

A Sawyer arm pushes a puck over a table. The physics and the reward are Meta-World's, and one step here is two of its
steps. The puck's start follows from the reset seed, and the goal is fixed and not drawn. An action moves the hand by up
to 2 cm along x, y and z, and closes the gripper. Without a display, set MUJOCO_GL=osmesa (Debian's libosmesa6).

    python -m nanovwm collect --env bench.arm_env:Arm-v0 --policy bench.arm_env:explore --camera front wrist \
        --size 48 64 --seed 0 --out arm
"""

import gymnasium as gym
import mujoco
import numpy as np
from metaworld.envs import SawyerPushEnvV3

HEIGHT, WIDTH = 48, 64
SUPERSAMPLING = 2
ACTION_REPEAT = 2
STATE_SIZE = 11  # 7 joint angles, the hand's x, y and z, and the gripper's opening from 0 to 1
HAND_LOW = np.array([-0.17, 0.5, 0.05])  # in metres. The hand stays in the front camera's view
HAND_HIGH = np.array([0.17, 0.8, 0.17])
PUCK_LOW = np.array([-0.1, 0.58, 0.02])  # where it starts
PUCK_HIGH = np.array([0.1, 0.7, 0.02])
GOAL = np.array([0.0, 0.86, 0.02])  # Meta-World wants it at least 15 cm from the puck's start
NOISE_STD = 0.4
NOISE_MEMORY = 0.75


class Observation(dict):
    """The keys "front", "wrist" and "state". The attributes are privileged, and are never stored in an episode."""

    puck: np.ndarray  # [3] its position
    scripted_action: np.ndarray  # [4]


def explore(observation):
    """Return the script's noisy action. The environment keeps the script, so an episode follows from its seed."""
    return observation.scripted_action


class Script:
    """Pushes the puck, carries it, or wanders, in random order and with Ornstein-Uhlenbeck noise on the actions."""

    def __init__(self, rng):
        self.rng = rng
        self.noise = rng.standard_normal(4)
        self.waypoints = []  # (the hand's position, the gripper's action)
        self.steps_left = 0  # until the first waypoint is given up

    def act(self, hand, puck):
        if self.waypoints and (self.steps_left == 0 or np.linalg.norm(self.waypoints[0][0] - hand) < 0.025):
            self.waypoints.pop(0)
            self.steps_left = 12
        if not self.waypoints:
            self.waypoints = self.plan(puck)
            self.steps_left = 12
        self.steps_left -= 1

        target, grip = self.waypoints[0]
        fresh = self.rng.standard_normal(4)
        self.noise = NOISE_MEMORY * self.noise + np.sqrt(1 - NOISE_MEMORY**2) * fresh
        towards = np.clip(20 * (target - hand), -0.8, 0.8)
        action = np.append(towards, grip) + NOISE_STD * self.noise
        return action.clip(-1, 1).astype(np.float32)

    def plan(self, puck):
        destination = self.rng.uniform(PUCK_LOW, PUCK_HIGH)
        low = np.array([0, 0, 0.03])  # from the puck to the hand, when the fingers are at the table
        high = np.array([0, 0, 0.1])
        behaviour = self.rng.choice(["push", "carry", "wander"], p=[0.45, 0.25, 0.3])
        if behaviour == "push":
            direction = (destination - puck) * [1, 1, 0]
            direction /= np.linalg.norm(direction)
            behind = puck - 0.06 * direction
            waypoints = [(behind + high, 0.7), (behind + low, 0.7), (puck + 0.08 * direction + low, 0.7)]
        elif behaviour == "carry":
            waypoints = [(puck + high, -0.7), (puck + low, -0.7), (destination + low, 0.7)]
        else:
            waypoints = [(self.rng.uniform(HAND_LOW, HAND_HIGH), self.rng.uniform(-1, 1))]
        return [(position.clip(HAND_LOW, HAND_HIGH), grip) for position, grip in waypoints]


class Arm(gym.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 40}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.render_mode = render_mode
        self.task = SawyerPushEnvV3()
        self.task._set_task_called = True  # reset() places the puck, in place of one of Meta-World's 50 fixed tasks
        self.task.hand_init_pos = np.array([0, 0.6, 0.15])
        self.task.mocap_low = HAND_LOW
        self.task.mocap_high = HAND_HIGH
        self.action_space = gym.spaces.Box(-1, 1, (4,))
        image = gym.spaces.Box(0, 255, (HEIGHT, WIDTH, 3), np.uint8)
        state = gym.spaces.Box(-np.inf, np.inf, (STATE_SIZE,))
        self.observation_space = gym.spaces.Dict(front=image, wrist=image, state=state)

        model = self.task.model
        model.geom("objGeom").rgba = (0.1, 0.3, 1, 1)  # the puck is blue, as the arm is red
        model.geom("objGeom").matid = -1
        aim(model.camera("corner"), position=(0.42, 0.8, 0.33), target=(0, 0.66, 0.06), fovy=38)
        # This one is in the hand's frame, whose x axis points down the fingers.
        aim(model.camera("gripperPOV"), position=(-0.04, 0, 0.07), target=(0.08, 0, 0), up=(-1, 0, 0), fovy=70)

        model.vis.quality.shadowsize = 0
        model.vis.quality.offsamples = 0
        model.vis.global_.offheight = SUPERSAMPLING * HEIGHT
        model.vis.global_.offwidth = SUPERSAMPLING * WIDTH
        self.renderer = mujoco.Renderer(model, SUPERSAMPLING * HEIGHT, SUPERSAMPLING * WIDTH)
        for flag in (
            mujoco.mjtRndFlag.mjRND_SHADOW,
            mujoco.mjtRndFlag.mjRND_REFLECTION,
            mujoco.mjtRndFlag.mjRND_SKYBOX,
        ):
            self.renderer.scene.flags[flag] = False
        self.drawn = mujoco.MjvOption()
        self.drawn.sitegroup[:] = 0  # the markers of the goal and the fingertips

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.task._last_rand_vec = np.concatenate([self.np_random.uniform(PUCK_LOW, PUCK_HIGH), GOAL])
        self.script = Script(self.np_random)
        task_observation, _ = self.task.reset()
        return self.observe(task_observation), {}

    def step(self, action):
        reward = 0.0
        for _ in range(ACTION_REPEAT):
            task_observation, task_reward, _, truncated, info = self.task.step(action)
            reward += task_reward
        return self.observe(task_observation), reward, False, truncated, info

    def observe(self, task_observation):
        hand = task_observation[:3]
        state = np.concatenate([self.task.data.qpos[:7], task_observation[:4]], dtype=np.float32)
        observation = Observation(front=self.view("corner"), wrist=self.view("gripperPOV"), state=state)
        observation.puck = task_observation[4:7]
        observation.scripted_action = self.script.act(hand, observation.puck)
        return observation

    def view(self, camera):
        self.renderer.update_scene(self.task.data, camera, self.drawn)
        blocks = self.renderer.render().reshape(HEIGHT, SUPERSAMPLING, WIDTH, SUPERSAMPLING, 3)
        return blocks.mean(axis=(1, 3)).round().astype(np.uint8)

    def render(self):
        return self.view("corner")

    def close(self):
        self.renderer.close()
        self.task.close()


def aim(camera, position, target, fovy, up=(0, 0, 1)):
    """Fix one of the model's cameras at `position` in its body's frame, looking at `target`."""
    backward = np.subtract(position, target)  # a camera looks along its -z
    backward /= np.linalg.norm(backward)
    right = np.cross(up, backward)
    right /= np.linalg.norm(right)
    axes = np.column_stack([right, np.cross(backward, right), backward])
    mujoco.mju_mat2Quat(camera.quat, axes.ravel())
    camera.pos = position
    camera.fovy = fovy
    camera.mode = mujoco.mjtCamLight.mjCAMLIGHT_FIXED


gym.register("Arm-v0", Arm, max_episode_steps=100)
